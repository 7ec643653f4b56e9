# A model from scratch on a corpus of your own. The tokenizer, the depth and the horizon all follow from the corpus.
# It names no source: lmkiln train text data.source=FOLDER
name: text
data:
  # Collections of text often hold a document twice, and one of the copies could end up in the holdout.
  dedup: exact
sampling:
  max_new_tokens: 128
