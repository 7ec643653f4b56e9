# `lmkiln up` applies these, and `lmkiln schedule` adds to them. Run one with `prefect deployment run train-lm/own`.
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
    name: own
    description: Trains the model of this project's recipe.yaml.
    parameters: {recipe: recipe.yaml}

  - <<: *train
    name: demo
    description: Trains a tiny model on synthetic captions.
    parameters: {recipe: demo}

  - <<: *train
    name: coco
    description: Fine-tunes GPT-2 on COCO captions. Needs a GPU.
    parameters: {recipe: coco}
