# DistilBERT on WNUT 2017's entities. Give --train_data train.conll --val_data dev.conll --test_data test.conll.
task: token_classification
model: distilbert/distilbert-base-uncased

batch_size: 8
global_batch_size: 16
eval_batch_size: 32
num_epoch: 3
lr: 7e-5
warmup_ratio: 0.1

monitor: f1  # On val_data. The test set is scored once, at the end.
save_total_limit: 1
log_step: 50
work_dir: runs/wnut17
