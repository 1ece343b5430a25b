# A linear head, from 100 labels, on the frozen encoder of configs/vae.yaml's run.
task: examples/vae.py:classifier
init_from: runs/vae/final
init_ignore: [head, posterior, decoder]  # Only the encoder is in both models.
train_only: [head]

batch_size: 20
num_epoch: 60
lr: 1e-2
eval_epoch: 20
save_strategy: none
log_step: 100
work_dir: runs/vae_classifier
