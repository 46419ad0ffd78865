description: Adds nothing, since the guard holds the files that editors, shells, git and agents run on the host
