# What each job starts with. KEY is its own word, and the directory is its own too.
set -euo pipefail
exec 2>&1
trap 'echo "line $LINENO failed: $BASH_COMMAND"' ERR

# again repeats what a kill may cut off, and counts the repeats.
again() {
	for _ in {1..100}; do
		"$@" && return
		echo "again: $*" >&2
		sleep 0.1
	done
	return 1
}

launch() { supctl launch --name "$KEY" --label "job=$KEY" "$@"; }
inside() { supctl exec "$1" -- sh -ec "$2" </dev/null; }

# finish tears down the job's sandboxes, of which a repeated fork makes more.
finish() {
	local ids id
	ids=$(again supctl ls -q --label "job=$KEY")
	for id in $ids; do again supctl teardown "$id"; done
}

# tidy drops what the job's sandboxes have kept. The supervisor keeps whatever a killed helper could not check.
tidy() {
	local ids id
	ids=$(again supctl ls -q --all --label "job=$KEY")
	for id in $ids; do
		again drop git discard "$id"
		again drop discard "$id"
	done
}

drop() { local said; said=$(supctl "$@" 2>&1) || [[ $said =~ ' no '(change|commit|guarded|kept|private|sandbox) ]] || { echo "$said"; false; }; }
