# GPT-2 learns to complete a search query, given the levels of three quality scores (QCQC).
name: coco
data:
  source: hf://Johnny050407/QCQC/**/data.pt
  text: texts
  clean: [collapse_whitespace, strip_final_period]
  holdout: {fraction: 0.2, group_by: image_ids, seed: 42}
prompt:
  template: "<|startoftext|>Similarity: {sim}, Aesthetic: {aes}, DeQA Quality: {iqa}, Query: {text}"
  conditions:
    sim: {column: faiss_sim, percentiles: [33, 66], levels: [low, medium, high]}
    aes: {column: aesthetics, percentiles: [33, 66], levels: [low, medium, high]}
    iqa: {column: IQAs, percentiles: [33, 66], levels: [low, medium, high]}
tokenizer:
  special_tokens: ["<|startoftext|>"]
model:
  pretrained: openai-community/gpt2
  context_length: 128
train:
  epochs: 20
  batch_size: 2048
  optimizer: adamw
  lr: 2.0e-3
  warmup: 100
  schedule: cosine
sampling:
  # QCQC also sets repetition_penalty: 1.2. GPT-2's logits lie near -100, so that forbids a second "a" outright.
  no_repeat_ngram_size: 2
  max_new_tokens: 40
