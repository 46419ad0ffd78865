# A file that the remote API has taken outlasts a pause.
call() { curl -sS --fail-with-body -H "X-API-Key: $API_KEY" "${@:2}" "$API$1"; }
made=$(again call /v2/sandboxes -H "Idempotency-Key: $KEY" -d '{}' | tail -n 1)
[[ $made =~ \"sandboxID\":\"([0-9a-f]+)\" ]] && id=${BASH_REMATCH[1]}
[[ $made =~ \"envdAccessToken\":\"([0-9a-f]+)\" ]] && file=(/files?path=file -H "E2b-Sandbox-Id: $id" -H "X-Access-Token: ${BASH_REMATCH[1]}")
again call "${file[@]}" -H 'Content-Type: application/octet-stream' -d "$KEY"
paused() { [[ $(call "/sandboxes/$id") == *'"state":"paused"'* ]] || call "/sandboxes/$id/pause" -d '{"memory":false}'; }
again paused
again call "/sandboxes/$id/connect" -d '{}'
again call "${file[@]}" -o got
[[ $(<got) == "$KEY" ]]
gone() { [[ $(call "/sandboxes/$id" -X DELETE -o /dev/null -w '%{http_code}') == [24]04 ]]; }
again gone
