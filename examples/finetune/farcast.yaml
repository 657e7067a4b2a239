# Fine-tunes a small language model on your own text. A second attempt goes on from the last checkpoint.
# On spot machines, keep that in a bucket: outputs: {checkpoints: {to: s3://BUCKET/run, every: 5m, restore: true}}
name: finetune
env:
  MODEL: distilbert/distilgpt2   # a name on the Hugging Face Hub, or a folder
  TEXT: sayings.txt
  STEPS: 60
  SAVE_EVERY: 20
  LR: 5e-5
outputs:
  checkpoints: ./results
dependencies: [torch, transformers]
run: python train.py
timeout: 1h
grace: 60
retry: {attempts: 3, when: [preemption, node_failure, timeout]}
