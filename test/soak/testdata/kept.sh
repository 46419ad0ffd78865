# Files outlast a stop, and a fork has them.
id=$(again launch --keep --max-disk 64MiB)
again inside "$id" "echo $KEY >file"
again supctl stop "$id"
again supctl start "$id"
fork=$(again supctl fork "$id")
again inside "$id" 'echo later >file'
[[ $(again inside "$fork" 'cat file') == "$KEY" ]]
finish
