"""`Engine`: the engine on a thread of its own, which takes requests from any other thread."""

import atexit
import collections
import dataclasses
import itertools
import os
import threading
import time
from collections.abc import Mapping
from typing import Self, Unpack, overload

import jax

from gemma_jax import processes
from gemma_jax.api.generation_config import options_for
from gemma_jax.api.loaded import Prompt, weights_of
from gemma_jax.api.model import Model
from gemma_jax.api.options import GenerationKeywords, GenerationOptions, ListOptions
from gemma_jax.api.outputs import Completion
from gemma_jax.api.request import Request, assign_seeds, fresh_seeds
from gemma_jax.engine.buckets import SchedulerConfig
from gemma_jax.engine.core import EngineCore
from gemma_jax.engine.runner import Weights
from gemma_jax.engine.scheduler import LOOKAHEAD
from gemma_jax.errors import EngineError, GemmaJaxError, Option
from gemma_jax.model.params import named_tensors, tensor_specs
from gemma_jax.ops import mmap_limit
from gemma_jax.ops.weights import LowRank, Weight, base_of, stack_adapters
from gemma_jax.option_table import shows_options
from gemma_jax.text.chat_template import ChatIds, TurnEnd
from gemma_jax.text.messages import Json

Adapters = Mapping[str, str | os.PathLike[str]]

_HEARTBEAT_SECONDS = 1.0  # Other processes wait for the leader in a call that can time out.
_BURST_GAP_SECONDS, _BURST_GAPS = 0.003, 30
# For a server. Clients can ask for over a thousand shapes, and each program holds megabytes.
MAX_PROGRAMS = 512


class Engine:
    """Runs requests together as they arrive, with continuous batching and a prefix cache.

    Use it in a `with` block, or `close` it. With several processes, each submits the same requests
    in the same order. Process 0 decides when each one starts, and only its `cancel` and `close`
    count.

    Args:
        model: A model from `load`.
        batch_size: The most sequences that run at once. By default, the largest batch that fits.
        adapters: LoRA adapters that a request can choose, as a mapping from names to folders.

    Example:
        >>> with gj.Engine(gj.load("demo")) as engine:
        ...     requests = [engine.submit(text, max_new_tokens=1) for text in ("one two", "six")]
        ...     requests[0].result().text
        ' three'
    """

    def __init__(
        self,
        model: Model,
        batch_size: int | None = None,
        adapters: Adapters | None = None,
        *,
        _reserved_tokens: int | None = None,
    ) -> None:
        # The server gives `_reserved_tokens`. Only its process 0 gets requests, and sends them on.
        if not isinstance(model, Model):
            raise GemmaJaxError(f"Engine takes a model from load, not a {type(model).__name__}.")
        self.loras = LoRARegistry(model, adapters)
        self._is_server = _reserved_tokens is not None
        self._seeds = fresh_seeds()
        self._core = EngineCore(
            self.loras.weights(),
            ListOptions(batch_size=batch_size).batch_size,
            cache_prompts=True,
            reserved_tokens=_reserved_tokens or 0,
        )
        self._changed = threading.Condition()  # Guards `_arrivals`, `_stats` and `stopped_by`.
        self._arrivals: collections.deque[Request] = collections.deque()
        self._stats = self._core.stats()
        self.stopped_by: EngineError | None = None  # Why it takes no more requests.
        self._active: list[Request] = []  # In the core. Only the engine's thread changes these.
        self._thread = threading.Thread(target=self._serve, name="gemma-jax engine", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # Python would crash if it ended in the middle of a call.

    @overload
    def submit(
        self,
        prompt: Prompt,
        *,
        adapter: str | None = None,
        num_return: None = None,
        **options: Unpack[GenerationKeywords],
    ) -> Request[Completion]: ...

    @overload
    def submit(
        self,
        prompt: Prompt,
        *,
        adapter: str | None = None,
        num_return: int,
        **options: Unpack[GenerationKeywords],
    ) -> Request[list[Completion]]: ...

    @shows_options(GenerationOptions)
    def submit(
        self, prompt: Prompt, *, adapter: str | None = None, **options: object
    ) -> Request[Completion] | Request[list[Completion]]:
        """Queue one prompt and return its `Request` at once. A wrong request is refused here.

        Args:
            prompt: A string, a list of token ids or a list of messages.
            adapter: The name of one of the engine's `adapters`.
            {options}

        Example:
            >>> with gj.Engine(gj.load("demo")) as engine:
            ...     "".join(engine.submit("one two", max_new_tokens=2))
            ' three four'
        """
        number, model = self.loras.find(adapter)
        checked = options_for(model, options)
        request: Request = Request(model, prompt, checked, streamed=True, adapter=number)
        self.add([request])
        return request

    def stats(self) -> dict[str, int]:
        """Count the tokens and row steps so far, and the sequences that run or wait just now."""
        with self._changed:
            queued = sum(len(each.sequences) for each in self._arrivals if not each.stopped_by)
            return self._stats | {"waiting": self._stats["waiting"] + queued}

    def close(self) -> None:
        """Stop every request, wait for the call that is running, and free the KV cache."""
        self._refuse_more(EngineError("The engine was closed before the end."))
        self._thread.join()
        atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def scheduler_config(self) -> SchedulerConfig:
        return self._core.limits

    def add(self, requests: list[Request], max_waiting: int | None = None) -> bool:
        """For the server: queue all of them, or none if over `max_waiting` sequences would wait."""
        for request in requests:
            request.check_room(self._core)
        sequences = sum(len(request.sequences) for request in requests)
        with self._changed:
            if self.stopped_by:
                raise EngineError("This engine has been closed. Make another.")
            if max_waiting is not None and self.stats()["waiting"] + sequences > max_waiting:
                return False
            assign_seeds(requests, self._seeds)
            self._arrivals += requests
            self._changed.notify()
        return True

    def stop(self, reason: EngineError) -> None:
        """For the server: end every request now, without waiting for the call that is running."""
        with self._changed:
            self._refuse_more(reason)
            for request in [*self._active, *self._arrivals]:
                request.end(self.stopped_by)

    def follow(self) -> None:
        """For the server's other processes: return once process 0 has closed its engine."""
        self._thread.join()
        if self.stopped_by and self.stopped_by.__cause__:
            raise self.stopped_by

    def _refuse_more(self, reason: EngineError) -> None:
        with self._changed:
            self.stopped_by = self.stopped_by or reason
            self._changed.notify()

    def _serve(self) -> None:
        try:
            while self._admit():
                self._core.step()
                self._core.scheduler.collect()
                self._publish()
                if not self._core.busy:  # An idle step forgets what the last requests needed.
                    self._core.step()
        except Exception as error:
            failure = EngineError(f"The engine failed: {error!r:.300}")
            failure.__cause__ = error
            self.stopped_by = failure
        with self._changed:
            self.stop(EngineError("Process 0 closed the engine."))
            self._active, self._arrivals = [], collections.deque()
            self._stats |= {"running": 0, "waiting": 0}
        self._core.close()

    def _admit(self) -> bool:
        """Apply the leader's arrivals and cancellations. False once it has closed."""
        if self._is_server:
            mmap_limit.keep_at_most(MAX_PROGRAMS)
        if processes.is_leader() and not self._core.busy:
            self._await_work()
        count = min(len(self._arrivals), max(0, LOOKAHEAD - self._core.waiting))
        known = self._active + [self._arrivals[index] for index in range(count)]
        cancelled = [index for index, request in enumerate(known) if request.stopped_by]
        closed, count, cancelled = processes.from_leader([bool(self.stopped_by), count, cancelled])
        if closed:
            return False
        if self._is_server and count and processes.several():
            self._broadcast(count)
        with self._changed:
            self._changed.wait_for(lambda: len(self._arrivals) >= count or self.stopped_by)
            new = [self._arrivals.popleft() for _ in range(count)]
            self._active += new
            for index in cancelled:
                self._active[index].cancel()
                self._active[index].abort()
            self._stats["waiting"] += sum(len(request.sequences) for request in new)
        for request in new:
            request.start(self._core)
        return True

    def _broadcast(self, count: int) -> None:
        """Give the other processes the leader's next `count` arrivals."""
        with self._changed:
            arrivals = list(itertools.islice(self._arrivals, count))
        sent = processes.from_leader(list(map(request_as_json, arrivals)))
        if not processes.is_leader():
            self._arrivals += [request_from_json(self.loras, fields) for fields in sent]

    def _await_work(self) -> None:
        """The rest of a burst gets a moment to arrive, so that the cache is sized only once."""
        with self._changed:
            timeout = _HEARTBEAT_SECONDS if processes.several() else None
            self._changed.wait_for(lambda: self._arrivals or self.stopped_by, timeout)
        for _ in range(_BURST_GAPS):
            before = len(self._arrivals)
            time.sleep(_BURST_GAP_SECONDS)
            if len(self._arrivals) == before:
                return

    def _publish(self) -> None:
        with self._changed:
            self._stats = self._core.stats()
        for request in self._active:
            request.publish()
        self._active = [request for request in self._active if not request.done]


class LoRARegistry:
    """A base with the adapters that requests may name. Each keeps its own template and stops."""

    def __init__(self, base: Model, adapters: Adapters | None) -> None:
        adapters = {} if adapters is None else adapters
        if not isinstance(adapters, Mapping) or not all(isinstance(n, str) for n in adapters):
            raise GemmaJaxError(
                Option("adapters"), ' must map names to folders, such as {"french": "out/lora"}.'
            )
        self.names: list[str | None] = [None, *adapters]  # In the order of their numbers.
        models = [base, *(_adapted(base, name, path) for name, path in adapters.items())]
        params = stack_adapters([model.params for model in models]) if adapters else base.params
        # With the stacked weights in their place, the separate ones are freed. So these models are
        # only good for encoding and checking.
        self.models = [dataclasses.replace(model, params=params) for model in models]

    def weights(self) -> Weights:
        return dataclasses.replace(weights_of(self.models[0]), stacked=len(self.names) > 1)

    def find(self, name: object) -> tuple[int, Model]:
        """An adapter's number and its model."""
        if name not in self.names:
            known = ", ".join(map(repr, self.names[1:])) or "none"
            raise GemmaJaxError(
                "There is no ", Option("adapter"), f" named {name!r:.80}. This engine has {known}."
            )
        number = self.names.index(name)
        return number, self.models[number]


def request_as_json(request: Request) -> Json:
    ids = request.given_ids
    chat = vars(ids) | {"end": vars(ids.end)} if isinstance(ids, ChatIds) else None
    return {
        "ids": ids,
        "chat": chat,
        "options": request.options.keywords(),
        "keywords": request.keywords,
        "seed": request.seed,
        "first_sample": request.first_sample,
    }


def request_from_json(loras: LoRARegistry, fields: Json) -> Request:
    ids = fields["ids"]
    if chat := fields["chat"]:
        ids = ChatIds(ids, **chat | {"end": TurnEnd(**chat["end"])})
    model = loras.models[fields["keywords"]["adapter"]]
    options = GenerationOptions(**fields["options"])
    request: Request = Request(model, ids, options, **fields["keywords"])
    request.seed, request.first_sample = fields["seed"], fields["first_sample"]
    return request


def _adapted(base: Model, name: str, path: str | os.PathLike[str]) -> Model:
    model = base.with_adapter(path)
    if model.origin.legacy_int4 and not base.origin.legacy_int4:
        raise GemmaJaxError(
            f"The adapter {name!r} was trained on an earlier release's int4 rounding of this base, "
            "so it can't share this one. Load the adapter itself as the model."
        )
    before, specs = named_tensors(base.params), tensor_specs(model.config)
    for tensor, weight in named_tensors(model.params).items():
        same_base = tensor in before and _same_arrays(base_of(weight), base_of(before[tensor]))
        if not same_base or (isinstance(weight, LowRank) and specs[tensor].role != "matrix"):
            raise GemmaJaxError(
                f"The adapter {name!r} can't share a batch with others: it changes {tensor}, and "
                "only plain LoRA of the layers' matrices can be chosen for each request. Load it "
                "as a model of its own, with ",
                Option("adapter"),
                ".",
            )
    return model


def _same_arrays(first: Weight, second: Weight) -> bool:
    return list(map(id, jax.tree.leaves(first))) == list(map(id, jax.tree.leaves(second)))
