kind: service
name: minilm
command: [python, server.py]
ready_http: /health
---
name: embed
needs: [minilm]
each_file: texts/*.txt
output_dir: embeddings
resources: {cpus: 0.25}
retries: 2
run: curl -sS --fail-with-body --noproxy '*' --data-binary "@$BATCH_INPUT" "http://$BATCH_SERVICE_MINILM/embed" > "$BATCH_OUTPUT"
