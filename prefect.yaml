# `lmkiln up` applies these. Each sets only `recipe`, since Prefect replaces `overrides` whole.
name: lmkiln

pull:
  - prefect.deployments.steps.set_working_directory:
      directory: "{{ $PWD }}"

definitions:
  pool: &pool
    name: lmkiln
    # Keeps Prefect's lines about its own steps out of a run's log. lmkiln's lines stay.
    job_variables: {env: {PREFECT_LOGGING_LEVEL: WARNING}}
  train: &train
    entrypoint: lmkiln.flows.train_lm.train_lm
    work_pool: *pool

deployments:
  - <<: *train
    name: demo
    description: The coco graph on synthetic captions, with a tiny model.
    parameters: {recipe: demo}

  - <<: *train
    name: coco
    description: Fine-tunes GPT-2 on COCO captions, conditioned on three quality scores.
    parameters: {recipe: coco}

  - <<: *train
    name: coco-captions
    description: Fine-tunes GPT-2 on the official COCO captions, which have no scores.
    parameters: {recipe: coco-captions}

  - <<: *train
    name: text
    description: Trains a model from scratch on your text. Needs data.source in `overrides`.
    parameters: {recipe: text}

  - <<: *train
    name: music
    description: Trains an xLSTM on four-bar chorales.
    parameters: {recipe: music}

  - <<: *train
    name: assistant
    description: Trains a small assistant from text to chats to preferences, as three recipes.
    parameters: {recipe: assistant}

  - name: default
    description: Converts a tokenizer to a verified tokenizer.json. Needs `source` and `out`.
    entrypoint: lmkiln.flows.convert_tokenizer.convert_tokenizer
    work_pool: *pool

  - name: coco
    description: Retrains when the data or the recipe has changed. `lmkiln schedule coco` turns it on.
    entrypoint: lmkiln.flows.retrain_lm.retrain_lm
    work_pool: *pool
    parameters: {recipe: coco}
    concurrency_limit: {limit: 1, collision_strategy: CANCEL_NEW}
    schedules:
      - {cron: 0 3 * * *, active: false}
