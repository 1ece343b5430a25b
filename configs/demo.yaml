# A small GPT on characters, in about a minute on a CPU. `make demo` gives it Python's reference text.
task: causal_lm
layers: 3
heads: 4
width: 96
max_length: 64

batch_size: 16
eval_batch_size: 64
max_steps: 1000
lr: 3e-3
lr_scheduler: cosine
warmup_ratio: 0.05

eval_step: 250
save_step: 250
save_total_limit: 2
log_step: 50
work_dir: runs/demo
