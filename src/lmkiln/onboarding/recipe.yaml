# yaml-language-server: $schema=recipe.schema.json
name: NAME
data:
  source: data/      # a file, folder, glob or URL
  dedup: exact
train:
  minutes: 10        # at most; or steps, or epochs; with none of them, as long as the text is worth
sampling:
  max_new_tokens: 128

# To fine-tune instead of training from scratch:
# model:
#   pretrained: HuggingFaceTB/SmolLM2-135M

# To keep the best model in a private repo on the Hub, with HF_TOKEN in .env:
# publish:
#   repo: OWNER/MODEL
