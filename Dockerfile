# The image of a team's workers, for Prefect and for Dask. docs/team.md says how to run it.
FROM python:3.11-slim-bookworm

# g++ is for torch.compile, and git for the commit that a run records. PyPI's torch brings its own CUDA libraries.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ git \
    && rm -rf /var/lib/apt/lists/*

COPY . /opt/lmkiln
RUN pip install --no-cache-dir --constraint /opt/lmkiln/constraints.txt '/opt/lmkiln[dask]'

RUN useradd --create-home --uid 1000 kiln && install --directory --owner kiln /project /state
USER kiln
ENV LMKILN_HOME=/state/lmkiln HF_HOME=/state/huggingface DO_NOT_TRACK=1
VOLUME /state
WORKDIR /project

# A run takes all the GPUs that it sees, so a worker takes one run at a time.
CMD ["prefect", "worker", "start", "--pool", "gpu", "--type", "process", "--limit", "1"]
