"""Scores an export with transformers alone, one example at a time, beside the figure that its run logged.

python benchmarks/check_exports.py runs/banking77/best test.csv
python benchmarks/check_exports.py runs/gsm8k_lora/best test.jsonl
"""

import csv
import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline


def accuracy(folder, file):
    rows, classify = list(csv.DictReader(file)), pipeline("text-classification", folder)
    return sum(classify(row["text"])[0]["label"] == row["category"] for row in rows) / len(rows)


@torch.no_grad()
def answer_loss(folder, file):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    total = count = 0
    for record in map(json.loads, file):
        prompt = tokenizer(record["question"] + "\n").input_ids
        answer = [*tokenizer(record["answer"]).input_ids, tokenizer.eos_token_id]
        loss = model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss
        total, count = total + loss.item() * len(answer), count + len(answer)
    return total / count


folder, data = sys.argv[1:]
key, score = ("test/accuracy", accuracy) if data.endswith(".csv") else ("test/loss", answer_loss)
with open(data, encoding="utf-8", newline="") as file:
    print(f"{key} from the export: {score(folder, file):.7f}")
print(f"{key} as logged:       {json.loads((Path(folder) / 'surestep.json').read_text())['figures'][key]:.7f}")
