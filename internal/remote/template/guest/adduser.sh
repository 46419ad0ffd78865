# Adds the account $1, unless the sandbox has it, and lets it use sudo once that is installed.
# An image may have little but a shell, so this needs neither useradd nor adduser.
set -eu
name=$1

# has FILE FIELD VALUE says whether an entry of FILE has that name or that id.
has() {
	while IFS=: read -r entry _ id _ || [ -n "$entry" ]; do
		case $2:$3 in "name:$entry" | "id:$id") return 0 ;; esac
	done <"$1"
	return 1
}

if ! has /etc/passwd name "$name"; then
	number=1000
	while has /etc/passwd id $number || has /etc/group id $number; do
		number=$((number + 1))
	done
	shell=/bin/sh
	[ ! -x /bin/bash ] || shell=/bin/bash
	mkdir -p "/home/$name" /etc/sudoers.d
	# What the home has already may be a volume, and keeps its owners.
	chown $number:$number "/home/$name"
	for file in /etc/skel/* /etc/skel/.[!.]*; do
		copy=/home/$name/${file##*/}
		if [ -e "$file" ] && [ ! -e "$copy" ]; then
			cp -R "$file" "$copy"
			chown -R $number:$number "$copy"
		fi
	done
	# Every sandbox has this directory, and agent frameworks expect to write in it.
	[ "$name" != user ] || chown $number:$number /workspace 2>/dev/null || true
	has /etc/group name "$name" || echo "$name:x:$number:" >>/etc/group
	[ ! -f /etc/shadow ] || echo "$name:*:1::::::" >>/etc/shadow
	(umask 337 && echo "$name ALL=(ALL:ALL) NOPASSWD: ALL" >"/etc/sudoers.d/cordon-$number")
	echo "$name:x:$number:$number::/home/$name:$shell" >>/etc/passwd
fi

# Commands run in login shells, and many an /etc/profile replaces the PATH that the image has set.
if [ -f /etc/profile ] && [ ! -e /etc/profile.d/00-given-path.sh ] && grep -q '^[[:space:]]*\(export \)\{0,1\}PATH="\{0,1\}/' /etc/profile; then
	profile=$(cat /etc/profile)
	printf '%s\n' 'given_path=$PATH' "$profile" >/etc/profile
	mkdir -p /etc/profile.d
	echo 'PATH=${given_path:-$PATH}; unset given_path' >/etc/profile.d/00-given-path.sh
fi
