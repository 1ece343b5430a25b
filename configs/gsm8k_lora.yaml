# distilgpt2 with LoRA on GSM8K's answers. Give --train_data train.jsonl --test_data test.jsonl.
task: causal_lm
model: distilbert/distilgpt2
max_length: 512
val_share: 0.01
lora_rank: 8

global_batch_size: 16
batch_size: 4
max_steps: 100
lr: 2e-3
warmup_steps: 10

eval_on_start: true
eval_step: 50
save_step: 50
save_total_limit: 1
sample_tokens: 60
work_dir: runs/gsm8k_lora
