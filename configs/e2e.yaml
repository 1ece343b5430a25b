# T5-small writes descriptions of restaurants. Give --train_data devset.csv --test_data testset_w_refs.csv.
task: seq2seq
model: google-t5/t5-small
prefix: "describe: "
val_share: 0.03

batch_size: 8
global_batch_size: 16
eval_batch_size: 32
num_epoch: 1
lr: 1e-3
warmup_ratio: 0.05

eval_generate: true
max_new_tokens: 80
save_total_limit: 1
log_step: 25
work_dir: runs/e2e
