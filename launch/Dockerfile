# An image for TPUs on GKE. Build it from the root of the checkout:
#   docker build --platform linux/amd64 --file launch/Dockerfile --tag IMAGE .
FROM python:3.12-slim

ENV PYTHONUNBUFFERED=1
WORKDIR /app

COPY . .
RUN pip install --no-cache-dir --constraint requirements.lock '.[tpu]'

# No shell in between, so that the trainer gets SIGTERM and Kubernetes gets the trainer's exit code.
ENTRYPOINT ["python", "-m", "bertjax"]
