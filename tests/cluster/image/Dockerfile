FROM fanout:0.3.0
COPY jobs.py .
ENV FANOUT_APP=jobs:app
