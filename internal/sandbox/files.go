package sandbox

type fileParts struct{}
