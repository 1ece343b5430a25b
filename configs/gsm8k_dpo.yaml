# DPO with LoRA on distilgpt2. examples/gsm8k_pairs.py makes the files for --train_data and --test_data.
task: preference
model: distilbert/distilgpt2
max_length: 1024
val_share: 0.005
lora_rank: 8
beta: 0.1

global_batch_size: 8
batch_size: 2
max_steps: 40  # Enough to see it work on a CPU.
lr: 5e-4
warmup_steps: 4

eval_step: 20
save_step: 20
save_total_limit: 1
log_step: 5
work_dir: runs/gsm8k_dpo
