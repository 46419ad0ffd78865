# A commit reaches the host's branch.
git init -q -b main .
git config user.name "$KEY"
git config user.email "$KEY@a.test"
git commit -q --allow-empty -m first
id=$(again launch --workspace . --git sync)
again inside "$id" "echo $KEY >file; git add file; git diff --cached --quiet || git commit -qm second"
finish
arrived() { [[ $(git log --format=%s main) == $'second\nfirst' ]] || { supctl git export "$id" && false; }; }
again arrived
git fsck --strict
[[ $(git show main:file) == "$KEY" && -z $(git status --porcelain) ]]
tidy
