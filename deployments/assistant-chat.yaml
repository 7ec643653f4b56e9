# The second of three: the base learns to answer.
name: assistant-chat
data:
  source: hf://datasets/HuggingFaceTB/smoltalk
  config: everyday-conversations
model:
  pretrained: assistant-base.yaml
  context_length: 1024
