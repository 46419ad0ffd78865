# Under gVisor, what is only in memory outlasts a stop too, and a fork has it.
id=$(again launch --keep --max-disk 64MiB --isolation gvisor)
again inside "$id" "echo $KEY >file; echo $KEY >/dev/shm/file"
again supctl stop "$id"
again supctl start "$id"
fork=$(again supctl fork "$id")
[[ $(again inside "$fork" 'cat file /dev/shm/file') == "$KEY"$'\n'"$KEY" ]]
finish
