# `lmkiln up` applies these, and `lmkiln schedule` adds to them. Run one with `prefect deployment run train-lm/own`.
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: "{{ $PWD }}"

definitions:
  train: &train
    entrypoint: lmkiln.flows.train_lm.train_lm
    work_pool: {name: lmkiln}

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
