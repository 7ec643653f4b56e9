# An xLSTM learns four-bar chorales that are written as words, such as NOTE_ON=67 and TIME_DELTA=4.
# If your rows are overlapping windows, keep each piece on one side: data.holdout.group_by=COLUMN
name: music
data:
  source: hf://datasets/TristanBehrens/js-fakes-4bars
  text: text
prompt:
  # Each row is then an example of its own, and starts from an empty state, as a sample does.
  template: "{text}"
tokenizer:
  kind: whitespace
model:
  architecture: xlstm
  depth: 2
  config: {num_heads: 4}
train:
  epochs: 6
  batch_size: 8
sampling:
  temperature: 0.8
  max_new_tokens: 512
