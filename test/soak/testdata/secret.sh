# The server gets the token, and the sandbox does not.
export TOKEN=token-0123456789-$KEY
id=$(again launch --secret "env=TOKEN,host=$KEY.wild.test")
answer=$(again inside "$id" "echo \$TOKEN; curl -sSf -H \"Authorization: Bearer \$TOKEN\" https://$KEY.wild.test/")
[[ $answer == *accepted && $answer != *"$TOKEN"* ]]
finish
