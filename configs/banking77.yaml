# MiniLM on Banking77's 77 intents. Give --train_data train.csv --test_data test.csv.
task: classification
model: sentence-transformers/all-MiniLM-L6-v2
val_share: 0.02  # Of train_data. It picks best/; the test set is scored once, at the end.

batch_size: 32
eval_batch_size: 64
group_by_length: true
num_epoch: 8
lr: 2e-4
warmup_ratio: 0.06
label_smoothing: 0.1

monitor: loss
save_total_limit: 1
log_step: 50
work_dir: runs/banking77
