# The coco graph in miniature: synthetic captions, a trained tokenizer and a tiny model.
name: demo
data:
  source: builtin://captions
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
  kind: bpe
  vocab_size: 448
  special_tokens: ["<|startoftext|>"]
model:
  depth: 2
  config: {num_attention_heads: 4}
  context_length: 64
train:
  steps: 200
  batch_size: 32
