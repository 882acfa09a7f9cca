FROM python:3.15-slim AS build
RUN python -m venv /opt/hubscore
WORKDIR /src
COPY requirements.txt .
RUN /opt/hubscore/bin/pip install --no-cache-dir --requirement requirements.txt
COPY pyproject.toml README.md LICENSE ./
COPY schemas schemas
COPY engine engine
COPY migrations migrations
COPY app app
RUN /opt/hubscore/bin/pip install --no-cache-dir --no-deps .

# No Postgres here: the image needs HUBSCORE_DATABASE_URL.
FROM python:3.15-slim
RUN useradd --uid 10001 --create-home hubscore
COPY --from=build /opt/hubscore /opt/hubscore
ENV PATH=/opt/hubscore/bin:$PATH
USER 10001
WORKDIR /home/hubscore
EXPOSE 8000
CMD ["hubscore", "serve", "--host", "0.0.0.0"]
