# docker build -t onggi-worker:0.2.0 examples/worker
FROM python:3.11-slim
# A blob loads only in the OpenVINO that compiled it: these are the versions of benches/corpus.
RUN pip install --no-cache-dir --no-deps numpy==2.4.6 openvino==2026.5.1 packaging==26.4 tokenizers==1.0.0
COPY worker.py /app/
USER 1000:1000
