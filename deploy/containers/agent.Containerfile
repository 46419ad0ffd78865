# A stand-in for your agent's image. One that uses an SDK does not need supctl.
FROM docker.io/library/busybox
COPY --from=localhost/cordon /usr/local/bin/supctl /usr/local/bin/supctl-mcp /usr/local/bin/
CMD ["sh", "-c", "trap exit TERM; sleep 2147483647 & wait"]
