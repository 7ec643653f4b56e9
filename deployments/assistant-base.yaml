# The first of three recipes that make a small assistant: text, then chats, then preferences. See assistant.yaml.
name: assistant-base
data:
  dedup: exact
  mix:
    web: {source: hf://datasets/HuggingFaceFW/fineweb-edu, config: sample-10BT, limit: 400MB, weight: 3}
    stories: {source: hf://datasets/roneneldan/TinyStories, limit: 300MB, weight: 1}
tokenizer:
  # Its tokens are in the vocabulary from the start.
  chat_template: chatml
model:
  context_length: 1024
