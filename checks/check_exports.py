"""Scores an export without surestep, one example at a time, beside the figure that its run logged.

python checks/check_exports.py runs/banking77/best test.csv
"""

import csv
import json
import sys
from collections import defaultdict
from itertools import groupby, zip_longest
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline


def accuracy(folder, file):
    rows, classify = list(csv.DictReader(file)), pipeline("text-classification", folder)
    return sum(classify(row["text"])[0]["label"] == row["category"] for row in rows) / len(rows)


def loss(folder, file):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    total = count = 0
    for record in map(json.loads, file):
        prompt = tokenizer(record["question"] + "\n").input_ids
        answer = [*tokenizer(record["answer"]).input_ids, tokenizer.eos_token_id]
        mean = model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss
        total, count = total + mean.item() * len(answer), count + len(answer)
    return total / count


def f1(folder, file):
    from seqeval.metrics import f1_score

    tagger, true, guessed = pipeline("token-classification", folder), [], []
    for is_nonempty, lines in groupby(map(str.split, file), bool):
        if is_nonempty:
            words, tags = zip(*lines, strict=True)
            inputs = tagger.tokenizer(list(words), is_split_into_words=True, return_tensors="pt")
            numbers, of_tokens = tagger.model(**inputs).logits[0].argmax(-1).tolist(), inputs.word_ids()
            names = [tagger.model.config.id2label[number] for number in numbers]
            guessed.append([names[of_tokens.index(at)] if at in of_tokens else "O" for at in range(len(words))])
            true.append(list(tags))
    return f1_score(true, guessed)


def bleu(folder, file):
    import sacrebleu

    model, tokenizer = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    references = defaultdict(list)
    for row in csv.DictReader(file):
        references[row["mr"]].append(row["ref"])
    outputs = (model.generate(**tokenizer(f"describe: {facts}", return_tensors="pt"))[0] for facts in references)
    written = [tokenizer.decode(each, skip_special_tokens=True) for each in outputs]
    return sacrebleu.corpus_bleu(written, list(zip_longest(*references.values()))).score


def reward_accuracy(folder, file):
    trained, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    base = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

    def reward(prompt, answer):  # The prompt's own share is the same on both sides.
        ids = torch.tensor([tokenizer(prompt + answer + tokenizer.eos_token).input_ids])
        return (base(ids, labels=ids).loss - trained(ids, labels=ids).loss) * (ids.shape[1] - 1)

    pairs = list(map(json.loads, file))
    wins = [reward(pair["prompt"], pair["chosen"]) > reward(pair["prompt"], pair["rejected"]) for pair in pairs]
    return sum(map(bool, wins)) / len(pairs)


folder, data = sys.argv[1:]
logged = json.loads((Path(folder) / "surestep.json").read_text())["figures"]
score = next(each for each in (f1, bleu, reward_accuracy, accuracy, loss) if f"test/{each.__name__}" in logged)
with open(data, encoding="utf-8", newline="") as file, torch.no_grad():
    print(f"test/{score.__name__} from the export: {score(folder, file):.7f}")
print(f"test/{score.__name__} as logged:       {logged[f'test/{score.__name__}']:.7f}")
