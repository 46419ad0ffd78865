package spec

// DefaultPath is a command's PATH unless the spec or the command sets one.
const DefaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
