package gitpush

import (
	"bytes"
	"errors"
	"fmt"
)

// maxHaves bounds the commits that a server is asked about.
const maxHaves = 1024

// keeps reports whether a command leaves its branch all the commits that it has. Ids name their
// content, so the workload cannot invent an ancestor.
func (h history) keeps(c command, server UploadPack) (bool, error) {
	if isZero(c.old) {
		return true, nil // the server refuses this if the branch exists
	}
	var outside []string
	seen := map[string]bool{}
	for todo := []string{c.new}; len(todo) > 0; todo = todo[1:] {
		switch id := todo[0]; {
		case id == c.old:
			return true, nil
		case seen[id]:
		case h[id] == nil:
			outside = append(outside, id)
		default:
			todo = append(todo, parents(h[id])...)
		}
		seen[todo[0]] = true
	}
	if len(outside) == 0 {
		return false, nil
	}
	return leadTo(server, outside[:min(len(outside), maxHaves)], c.old)
}

// leadTo asks the server whether old is an ancestor of one of its commits haves. It is, if a
// client that has those needs nothing more to have old.
func leadTo(server UploadPack, haves []string, old string) (bool, error) {
	capabilities := "side-band-64k no-progress"
	if len(old) == 64 {
		capabilities += " object-format=sha256"
	}
	request := appendPacket(appendPacket(nil, fmt.Appendf(nil, "want %s %s\n", old, capabilities)), nil)
	for _, id := range haves {
		request = appendPacket(request, []byte("have "+id+"\n"))
	}
	answer, err := server(appendPacket(request, []byte("done\n")))
	if err != nil {
		return false, err
	}
	defer answer.Close()
	var header []byte
	for len(header) < packHeaderBytes {
		switch packet, err := readPacket(answer); {
		case err != nil || packet == nil || packet[0] == bandError || bytes.HasPrefix(packet, []byte("ERR")):
			return false, errors.New("the server did not answer a fetch of the branch; fetch, and try again")
		case packet[0] == bandData:
			header = append(header, packet[1:]...)
		}
	}
	count, err := objectCount(header)
	return count == 0 && err == nil, err
}
