# From text to chats to preferences. The two recipes before this one run first, and are cached like any stage.
# To use your own data, copy all three files and change their sources.
name: assistant
data:
  source: hf://datasets/trl-lib/ultrafeedback_binarized
  # What is longer would not fit the base's context.
  max_chars: 2500
model:
  pretrained: assistant-chat.yaml
  context_length: 1024
