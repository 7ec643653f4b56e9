# GPT-2 learns to write captions from COCO's official training captions, which have no scores.
name: coco-captions
data:
  source: zip://annotations/captions_train2017.json::http://images.cocodataset.org/annotations/annotations_trainval2017.zip
  sha256: 113a836d90195ee1f884e704da6304dfaaecff1f023f49b6ca93c4aaae470268
  text: caption
  clean: [collapse_whitespace, strip_final_period]
  # An image has five captions or so, which say much the same.
  holdout: {fraction: 0.05, group_by: image_id, seed: 42}
prompt:
  template: "Caption: {text}"
model:
  pretrained: openai-community/gpt2
  context_length: 128
train:
  epochs: 3
  batch_size: 256
  optimizer: adamw
  lr: 3.0e-4
  warmup: 100
  schedule: cosine
sampling:
  max_new_tokens: 40
