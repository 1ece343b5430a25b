# distilgpt2 with LoRA on GSM8K's answers. Give --train_data train.jsonl --test_data test.jsonl.
task: causal_lm
model: distilbert/distilgpt2
model_kwargs: {attn_pdrop: 0, embd_pdrop: 0, resid_pdrop: 0}
max_length: 512
val_share: 0.005
lora_rank: 8

global_batch_size: 16
batch_size: 4
max_steps: 50  # Enough to see it work on a CPU. For a whole epoch: --num_epoch 1
lr: 2e-3
warmup_steps: 5

eval_on_start: true
eval_step: 25
save_step: 25
save_total_limit: 1
sample_tokens: 60
work_dir: runs/gsm8k_lora
