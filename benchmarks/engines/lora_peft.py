"""peft's LoRA step. Arguments: a checkpoint, and a dtype with or without "-remat"."""

import os
import sys

os.environ["HF_HUB_OFFLINE"] = "1"  # Importing bitsandbytes could look for a kernel on the hub.

import peft
import torch
import transformers

from benchmarks.engines import serve

transformers.logging.disable_progress_bar()
dtype, _, remat = sys.argv[2].partition("-")
device = "cuda" if torch.cuda.is_available() else "cpu"
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=dtype).to(device)
if remat:
    model.gradient_checkpointing_enable({"use_reentrant": False})
config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
model = peft.get_peft_model(model, config).train()
trained = [weight for weight in model.parameters() if weight.requires_grad]
optimizer = torch.optim.AdamW(trained, lr=2e-4, weight_decay=0)


def step(rows: list[list[int]], _: int) -> None:
    ids = torch.tensor(rows, device=device)
    labels = ids[:, 1:].contiguous()
    loss = model(ids[:, :-1], labels=labels, shift_labels=labels, use_cache=False).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(trained, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss {loss.item():.4f}")


serve(step)
