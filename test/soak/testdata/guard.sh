# An ordinary file reaches the host, and one that the host would run is held.
id=$(again launch --workspace .)
again inside "$id" "echo $KEY >file; echo planted >.envrc"
finish
[[ $(<file) == "$KEY" && ! -s .envrc ]]
patch=$(again supctl diff --patch "$id")
[[ $patch == *+planted* ]]
tidy
