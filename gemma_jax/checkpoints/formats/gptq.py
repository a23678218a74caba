"""GPTQ weights of 4 or 8 bits. The tensors' shapes give the bits; the config gives the zeros."""

import math
from typing import Any

import numpy as np

from gemma_jax.checkpoints.tensor import FLOAT32, Tensor, WholeReads
from gemma_jax.errors import GemmaJaxError
from gemma_jax.ops.quantize import pack
from gemma_jax.ops.weights import Int4


def decode_gptq(found: dict[str, Tensor], settings: dict[str, Any]) -> None:
    """Replace each packed weight in `found`, and its companions, by the matrix it stands for."""
    layout = str(_setting(settings, "checkpoint_format", "format") or "gptq").lower()
    if settings.get("is_marlin_format"):
        layout = "marlin"
    if layout not in ("gptq", "gptq_v2"):
        raise _unsupported(f"the {layout} layout")
    whole_reads = WholeReads()
    for module in [key.removesuffix(".qweight") for key in found if key.endswith(".qweight")]:
        if f"{module}.qzeros" not in found:
            raise _unsupported("no qzeros, as in the earliest GPTQ-for-LLaMa")
        if _is_awq(found, module):
            raise _unsupported("AWQ's layout")
        if f"{module}.bias" in found and not found[f"{module}.bias"].whole().any():
            del found[f"{module}.bias"]  # Old writers add zeros to layers that have no bias.
        matrix = _Matrix(found, module, layout, settings, whole_reads)
        zeros = matrix.zeros()
        middle = 1 << (matrix.bits - 1)
        off_by_one = middle + (1 if layout == "gptq" else -1)
        if settings.get("sym", True) and (zeros == off_by_one).all():
            other = "gptq_v2" if layout == "gptq" else "gptq"
            raise GemmaJaxError(
                f"{matrix.qzeros.label} is labelled {layout}, which makes every zero point "
                f"{off_by_one}, not {middle}: all weights would be shifted. It was written as "
                f'{other}, so set "checkpoint_format": "{other}" in its quantization config.'
            )
        if layout == "gptq" and matrix.has_lost_zeros():
            raise GemmaJaxError(
                f"{matrix.qzeros.label} has zero points of 0 from a GPTQ writer before GPTQModel "
                "0.9, which overwrote their neighbours, so some weights can't be recovered. Use "
                "another release, or the unquantised model."
            )
        found[f"{module}.weight"] = matrix.tensor()


class _Matrix:
    def __init__(
        self,
        found: dict[str, Tensor],
        module: str,
        layout: str,
        settings: dict,
        whole_reads: WholeReads,
    ) -> None:
        parts = (found.pop(f"{module}.{part}") for part in ("qweight", "qzeros", "scales"))
        self.qweight, self.qzeros, self.scales = parts
        self.layout = layout
        self.whole_reads = whole_reads
        groups, rows = self.scales.shape
        bits = 32 * self.qzeros.shape[-1] / rows
        if bits not in (4, 8) or self.qweight.dtype != np.int32:
            bits = _setting(settings, "bits", "wbits", "w_bit") or bits
            raise _unsupported(f"{bits} bits, packed in {self.qweight.dtype}")
        self.bits = int(bits)
        columns = self.qweight.shape[0] * 32 // self.bits
        self.shape = (rows, columns)
        self.qweight.expect(self.qweight.shape[0], rows)
        self.qzeros.expect(groups, rows * self.bits // 32, dtype=np.int32)
        if f"{module}.g_idx" in found:
            self.group_of = found.pop(f"{module}.g_idx").expect(columns).whole().astype(np.int32)
        elif settings.get("desc_act"):
            raise GemmaJaxError(f"{module} was quantised with desc_act, but has no g_idx.")
        else:
            size = _setting(settings, "group_size", "groupsize", "q_group_size") or -1
            size = size if math.ceil(columns / size) == groups else columns // groups
            self.group_of = np.arange(columns) // size
        if self.group_of.min() < 0 or self.group_of.max() >= groups:
            raise ValueError(f"the columns of {module} don't fit its {groups} groups")

    def zeros(self) -> np.ndarray:
        """[out, groups]. Version 1 stores one less, and borrows from the next field to do so."""
        words = self.qzeros.whole().view(np.uint32)
        if self.layout == "gptq":
            words = words + np.uint32(0xFFFFFFFF // ((1 << self.bits) - 1))
        return self._fields(words).T

    def has_lost_zeros(self) -> bool:
        """Old writers stored 0 as -1 with no mask, which sets every higher bit of its word."""
        words = self.qzeros.whole().view(np.uint32)
        fields = self._fields(words).reshape(words.size, -1)
        is_full = fields == (1 << self.bits) - 1
        always_spreads = (is_full[:, :-1] <= is_full[:, 1:]).all()
        return bool(always_spreads and is_full[:, :-1].any())

    def tensor(self) -> Tensor:
        sizes = np.bincount(self.group_of)
        group = int(np.gcd.reduce(sizes))  # Ours are equal, so a short last group splits them all.
        order = np.argsort(self.group_of, kind="stable").astype(np.int32)
        groups = self.group_of[order[::group]]
        shuffled = (np.diff(self.group_of) < 0).any()
        symmetric = (self.zeros() == 8).all()

        def read(rows: slice) -> np.ndarray:
            codes, zeros, scales = self._rows(rows)
            return (codes - zeros[:, self.group_of]) * scales[:, self.group_of]

        def keep(rows: slice) -> Int4:
            codes, zeros, scales = self._rows(rows)
            leaves: list[Any] = [
                pack((codes[:, order] - 8).reshape(-1, len(groups), group)),
                scales[:, groups],
                None if symmetric else (zeros[:, groups] - 8).astype(np.int8),
                order if shuffled else None,
            ]
            return Int4(*leaves, dtype=FLOAT32)  # type: ignore[misc]

        kept = keep if self.bits == 4 and group % 2 == 0 else None
        return Tensor(self.qweight.label, self.shape, FLOAT32, read, self.bits, kept)

    def _rows(self, rows: slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        def read() -> tuple[np.ndarray, ...]:  # Our rows are the file's columns.
            return self.qweight.whole().T, self.zeros(), self.scales.whole().T.astype(np.float32)

        words, zeros, scales = self.whole_reads.get(self.qweight.label, read)
        return self._fields(words[rows]), zeros[rows], scales[rows]

    def _fields(self, words: np.ndarray) -> np.ndarray:
        """Along the last axis, lowest bits first."""
        fields = np.ascontiguousarray(words).view(np.uint8)
        if self.bits == 4:
            fields = np.stack([fields & 15, fields >> 4], -1).reshape(len(words), -1)
        return fields.astype(np.int16)


def _is_awq(found: dict[str, Tensor], module: str) -> bool:
    """It has the same names, but packs its codes along the outputs, as it does its zeros."""
    return found[f"{module}.qweight"].shape[-1] == found[f"{module}.qzeros"].shape[-1]


def _setting(settings: dict[str, Any], *spellings: str) -> Any:
    return next((settings[key] for key in spellings if key in settings), None)


def _unsupported(what: str) -> GemmaJaxError:
    return GemmaJaxError(
        f"This GPTQ checkpoint has {what}. Only 4 and 8 bits, packed in int32 as gptq or gptq_v2, "
        "are supported. Use such a release, or the unquantised model."
    )
