"""Fine-tunes a model on a text file with QLoRA. But for its first call, it is a script for bitsandbytes."""

import argparse
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, Trainer, TrainingArguments, set_seed

import kernlet

kernlet.replace_bitsandbytes()

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--output", default="adapter")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--length", type=int, default=128, help="tokens in a step")
parser.add_argument("--rank", type=int, default=16)
parser.add_argument("--save-every", type=int, default=10)
parser.add_argument("--resume", help="a checkpoint's folder")
options = parser.parse_args()

set_seed(0)
on_gpu = torch.cuda.is_available()
config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
model = AutoModelForCausalLM.from_pretrained(options.model, quantization_config=config)
adapter = LoraConfig(r=options.rank, lora_alpha=options.rank, target_modules="all-linear", task_type="CAUSAL_LM")
model = get_peft_model(prepare_model_for_kbit_training(model), adapter)

tokens = AutoTokenizer.from_pretrained(options.model)(options.text.read_text("utf-8"), return_tensors="pt").input_ids[0]
pieces = [{"input_ids": piece, "labels": piece} for piece in tokens.unfold(0, options.length, options.length)]
settings = TrainingArguments(
    options.output,
    optim="paged_adamw_8bit",
    learning_rate=1e-3,
    max_steps=options.steps,
    per_device_train_batch_size=1,
    save_steps=options.save_every,
    logging_steps=1,
    bf16=on_gpu,
    dataloader_pin_memory=on_gpu,
)
trainer = Trainer(model, settings, train_dataset=pieces)
trainer.train(options.resume)
trainer.save_model()
