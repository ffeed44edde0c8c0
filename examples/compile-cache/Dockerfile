# docker build -t onggi-compile-cache:0.2.0 examples/compile-cache
FROM python:3.11-slim
COPY requirements.txt /app/
RUN pip install --no-cache-dir --no-deps -r /app/requirements.txt
COPY engine.py /app/
USER 1000:1000
