# A 0.8 M parameter GPT on characters, at nanoGPT's CPU budget and with its recipe. Give --train_data.
task: causal_lm
layers: 4
heads: 4
width: 128
max_length: 64

# 12 sequences a step, as two micro-batches, so that one or two processes compute the same run.
global_batch_size: 12
batch_size: 6
eval_batch_size: 64
max_steps: 2000

lr: 1e-3
final_lr: 1e-4
lr_scheduler: cosine
warmup_steps: 100
optimizer_args: {betas: [0.9, 0.99]}
weight_decay: 0.1
max_grad_norm: 1

eval_strategy: step
eval_step: 250
log_step: 50
work_dir: runs/shakespeare
