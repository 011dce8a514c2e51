FROM fanout:0.1.0
COPY jobs.py .
ENV FANOUT_APP=jobs:app
