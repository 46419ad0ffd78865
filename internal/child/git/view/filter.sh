# Cordon's replacement for a git filter. It runs in the sandbox, and speaks git's
# long-running filter protocol, which gitattributes(5) describes.
#
# usage: filter DIR NAME CLEAN SMUDGE
#
# CLEAN and SMUDGE say what to do in each direction:
#   copy  pass the content through
#   run   try the command that git's config has here, and failing that, as none
#   none  answer from the files as they were at launch, or refuse the path
#   lfs   hand over to git-lfs, or without it, answer from the host's LFS objects
#
# DIR has those files by path in unchanged/ and edited/, and by object id in blobs/.
set -u
dir=$1 name=$2 clean=$3 smudge=$4

# fits says whether git-lfs has room for the copies that it makes of what it reads.
fits() {
	[ "$(git config lfs.storage)" != /var/tmp/git-lfs ] && return
	set -- $(du -sk "$dir/lfs/objects/" 2>/dev/null || echo 0)
	used=$1
	set -- $(df -Pk /var/tmp | tail -n 1)
	[ "$used" -lt $(($4 / 2)) ]
}

if [ "$clean" = lfs ] && [ -x "$(command -v git-lfs)" ] && fits; then
	[ -d "$dir/objects" ] && export GIT_ALTERNATE_OBJECT_DIRECTORIES="$dir/objects${GIT_ALTERNATE_OBJECT_DIRECTORIES:+:$GIT_ALTERNATE_OBJECT_DIRECTORIES}"
	[ "$smudge" = copy ] && exec git-lfs filter-process --skip
	exec git-lfs filter-process
fi
if [ "$clean" = run ]; then
	process=$(git config --get-all "filter.$name.process" | grep -vF "$0" | tail -n 1)
	case $(printf '0016git-filter-client\n000eversion=2\n0000' | sh -c "$process" 2>/dev/null) in
	*git-filter-server*) exec sh -c "$process" ;;
	esac
fi

work=$(mktemp -d) || exit
trap 'rm -rf "$work"' EXIT
trap 'exit 1' HUP INT PIPE TERM

take() { dd bs="$1" count=1 iflag=fullblock 2>/dev/null; }

# packet reads the length of the next packet into $length, and fails at a flush.
packet() {
	length=$(take 4)
	[ -n "$length" ] || exit
	length=$((0x$length - 4))
	[ "$length" -gt 0 ]
}

# receive copies the rest of a file's content, and adds its size to $size.
receive() {
	while packet; do
		take "$length" || exit
		size=$((size + length))
	done
}

# say writes lines of ASCII as packets, and a flush.
say() {
	for line; do printf '%04x%s\n' $((${#line} + 5)) "$line"; done
	printf 0000
}

# send answers with the content of a file.
send() {
	say status=success
	left=$(wc -c <"$1")
	while [ "$left" -gt 0 ]; do
		length=$((left < 65516 ? left : 65516)) left=$((left - length))
		printf '%04x' $((length + 4))
		take "$length" || exit
	done <"$1"
	printf 00000000
}

complain() {
	cat "$work/errors" >&2
	printf 'cordon: %s: %s, since its filter (%s) cannot run in the sandbox\n' "$path" "$1" "$name" >&2
}

# run tries the filter's own command. A pipeline that lacks its program or its key
# may still succeed, with complaints and no output.
run() {
	rest=$(git config "filter.$name.$command") line=
	[ -n "$rest" ] || return
	quoted=$(git rev-parse --sq-quote "$path")
	while [ "${rest#*%f}" != "$rest" ]; do
		line=$line${rest%%"%f"*}${quoted# } rest=${rest#*%f}
	done
	sh -c "$line$rest" <"$work/in" >"$work/out" 2>"$work/errors" || return
	[ -s "$work/out" ] || ! [ -s "$work/errors" ] || return
	cat "$work/errors" >&2
}

# only_looking says whether git runs a command that neither stores nor checks out
# the worktree's files. When in doubt it says no.
only_looking() {
	tr '\n\0' ' \n' <"/proc/$PPID/cmdline" | {
		read -r word
		while read -r word; do
			case $word in
			-c | -C | --git-dir | --work-tree | --namespace | --config-env) read -r word ;;
			status | diff | diff-files | diff-index | ls-files | cat-file | archive) exit 0 ;;
			commit) commits_index_alone && exit 0 || exit 1 ;;
			-*) ;;
			*) exit 1 ;;
			esac
		done
		exit 1
	}
}

# commits_index_alone reads the arguments of git commit.
commits_index_alone() {
	while read -r word; do
		case $word in
		-m | -qm | -sm | -F | --message | --file) read -r word ;;
		-q | -s | -n | --quiet | --signoff | --no-* | --amend | --allow-empty | --message=* | --file=* | --author=*) ;;
		*) return 1 ;;
		esac
	done
}

staged() { git cat-file blob ":0:$path" >"$work/out" 2>/dev/null; }

# same compares the content with a file. Small images have no cmp.
same() { [ -f "$1" ] && [ "$(sha256sum <"$1")" = "${sum:=$(sha256sum <"$work/in")}" ]; }

# refuse_change keeps a changed file out of the repository.
refuse_change() {
	if only_looking; then
		send "$work/out"
	else
		complain "git cannot store changes to this file"
		say status=error
	fi
}

# find_saved sets $saved to the file as it was at launch. If there is none, an
# empty file keeps its place, so that git does not commit its removal.
find_saved() {
	for saved in "$dir/edited/$path" "$dir/unchanged/$path"; do
		[ -f "$saved" ] && return
	done
	saved=$work/empty
	: >"$saved"
}

clean_file() {
	find_saved
	if staged && { { [ "$saved" != "$dir/edited/$path" ] && same "$saved"; } || same "$work/out" || same "$dir/blobs/$(git rev-parse ":0:$path")"; }; then
		send "$work/out"
	else
		echo "changed, but the filter $name cannot run in the sandbox" >"$work/out"
		refuse_change
	fi
}

smudge_file() {
	known=$dir/blobs/${blob:-$(git hash-object --no-filters --stdin <"$work/in")}
	if [ -f "$known" ]; then
		send "$known"
		return
	fi
	# Git has removed the file by now.
	find_saved
	[ -e "./$path" ] || only_looking || cp "$saved" "./$path"
	complain "git cannot check out this version of the file"
	# At an error git would stop halfway. This way it does the other files, and reports this one.
	if [ -n "$can_delay" ]; then say status=delayed; else say status=error; fi
}

# find_object sets $object to the file that holds the LFS object $oid.
find_object() {
	tail=${oid#??}
	for store in "$dir" "$(git rev-parse --git-common-dir)"; do
		object=$store/lfs/objects/${oid%"$tail"}/${tail%"${tail#??}"}/$oid
		[ -f "$object" ] && return
	done
	return 1
}

# pointed sets $oid from a file, and fails if that is no LFS pointer.
pointed() {
	[ "$(wc -c <"$1")" -lt 1024 ] && oid=$(sed -n 's/^oid sha256:\([0-9a-f]\{64\}\)$/\1/p' "$1") && [ -n "$oid" ]
}

# clean_lfs receives the content itself, which may be too large to keep.
clean_lfs() {
	if ! packet; then
		send /dev/null
		return
	fi
	size=$length
	take "$length" >"$work/in"
	sum=$({ cat "$work/in" && receive && echo "$size" >"$work/size"; } | sha256sum)
	sum=${sum%% *}
	if pointed "$work/in" && grep -q '^version https://' "$work/in"; then
		send "$work/in"
	elif staged && pointed "$work/out" && [ "$oid" = "$sum" ]; then
		send "$work/out"
	else
		oid=$sum
		printf 'version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize %s\n' "$oid" "$(cat "$work/size")" >"$work/out"
		if find_object; then send "$work/out"; else refuse_change; fi
	fi
}

smudge_lfs() {
	if ! pointed "$work/in"; then
		send "$work/in"
	elif find_object; then
		send "$object"
	else
		complain "the host has not fetched this version, and it stays a pointer"
		send "$work/in"
	fi
}

size=0
receive >/dev/null
say git-filter-server version=2
capabilities="capability=clean capability=smudge"
case $(receive) in *capability=delay*) capabilities="$capabilities capability=delay" ;; esac
say $capabilities

while :; do
	command= path= blob= can_delay= sum= size=0
	while packet; do
		line=$(take "$length")
		case $line in
		command=*) command=${line#*=} ;;
		pathname=*) path=${line#*=} ;;
		blob=*) blob=${line#*=} ;;
		can-delay=1) can_delay=1 ;;
		esac
	done
	: >"$work/errors"
	case $command in
	clean) way=$clean ;;
	smudge) way=$smudge ;;
	*)
		# Of the files that were put off, none is ever ready.
		say && say status=success
		continue
		;;
	esac
	if [ "$command $way" = "clean lfs" ]; then
		clean_lfs
		continue
	fi
	receive >"$work/in"
	if [ "$way" = copy ]; then
		send "$work/in"
	elif [ "$way" = lfs ]; then
		smudge_lfs
	elif [ "$way" = run ] && run; then
		send "$work/out"
	elif [ "$command" = clean ]; then
		clean_file
	else
		smudge_file
	fi
done
