# Give --train_data: a folder of the Free Spoken Digit Dataset's recordings.
task: examples/tts.py:task
batch_size: 25
group_by_length: true
num_epoch: 50
lr: 3e-3
lr_scheduler: cosine
warmup_steps: 30

loss_weights: {mel_loss: 1, stop_loss: 0.5, guide_loss: 1}
schedules:
  model.teacher_forcing: {by: epoch, points: {5: 1, 30: 0}}

monitor: mel_loss
eval_epoch: 10
save_epoch: 10
save_total_limit: 1
sample_from_step: 300
log_step: 90
work_dir: runs/tts
