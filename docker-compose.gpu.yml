# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --build --wait
# Gives Triton the host's GPUs. The host needs NVIDIA's driver and the NVIDIA Container Toolkit.
services:
  triton:
    ulimits:
      memlock: -1
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
