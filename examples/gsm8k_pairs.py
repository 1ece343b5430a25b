"""Makes preferences of GSM8K: a problem's own answer is chosen, and the next problem's is rejected.

python examples/gsm8k_pairs.py train.jsonl pairs.jsonl
python examples/gsm8k_pairs.py test.jsonl test_pairs.jsonl 200

Each answer is chosen once and rejected once, so only how it fits the question tells the two apart.
"""

import json
import sys

source, target, *most = sys.argv[1:]
with open(source, encoding="utf-8") as file:
    problems = [json.loads(line) for line in file][: int(most[0]) if most else None]
with open(target, "w", encoding="utf-8") as file:
    for problem, other in zip(problems, problems[1:] + problems[:1], strict=True):
        pair = {"prompt": problem["question"] + "\n", "chosen": problem["answer"], "rejected": other["answer"]}
        print(json.dumps(pair), file=file)
