# An xLSTM learns four-bar chorales that are written as words, such as NOTE_ON=67 and TIME_DELTA=4.
# With a data.source of your own, keep each piece's overlapping windows on one side: data.holdout.group_by=COLUMN
name: music
data:
  source: hf://datasets/TristanBehrens/js-fakes-4bars
  text: text
  # Its own test split, since rows drawn by chance could share bars with those that are trained on.
  holdout: {source: "hf://datasets/TristanBehrens/js-fakes-4bars", split: test}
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
