package fileapi

import (
	"bytes"
	"io/fs"
	"strings"

	"google.golang.org/protobuf/types/known/timestamppb"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/model/filesmsg"
)

// maxAttributeName is the kernel's limit, less the prefix "user.".
const maxAttributeName = 250

func modeFromProto(field string, mode *uint32) (*fs.FileMode, error) {
	if mode == nil {
		return nil, nil //nolint:nilnil // The mode stays.
	} else if *mode > uint32(fs.ModePerm) {
		return nil, invalid(field, "%#o is more than the permission bits, 0777; setuid, setgid and sticky cannot be set", *mode)
	}
	return new(fs.FileMode(*mode)), nil
}

// entryFromProto converts and checks start, which is the request's field of that name.
func entryFromProto(field string, start *cordonv1.WriteFileStart) (entry filesmsg.Entry, err error) {
	entry = filesmsg.Entry{Type: max(filesmsg.Type(start.GetType()), filesmsg.Regular), Target: start.GetLinkTarget(), Sparse: start.GetSparse(), Owner: start.GetOwner()}
	if entry.Mode, err = modeFromProto(field+".mode", start.Mode); err != nil {
		return entry, err
	}
	size := 0
	for name, value := range start.GetAttributes() {
		a := filesmsg.Attribute{Name: []byte(name), Value: value}
		if name == "" || len(name) > maxAttributeName || strings.ContainsRune(name, 0) {
			return entry, invalid(field+".attributes", "the name %.80q must have 1 to %d bytes and no NUL", name, maxAttributeName)
		} else if size += a.Size(); size > filesmsg.MaxAttributeBytes {
			return entry, invalid(field+".attributes", "they come to over %d bytes", filesmsg.MaxAttributeBytes)
		}
		entry.Attributes = append(entry.Attributes, a)
	}
	switch isLink := entry.Type == filesmsg.Symlink; {
	case entry.Type == filesmsg.Special:
		return entry, invalid(field+".type", "FIFOs, sockets and devices cannot be written")
	case size > 0 && entry.Type != filesmsg.Regular:
		return entry, invalid(field+".attributes", "only a regular file can be given any")
	case isLink && start.Mode != nil:
		return entry, invalid(field+".mode", "a symbolic link has no mode")
	case isLink != (len(entry.Target) > 0):
		return entry, invalid(field+".link_target", "a symbolic link needs one, and nothing else has one")
	case len(entry.Target) > filesmsg.MaxPath || bytes.IndexByte(entry.Target, 0) >= 0:
		return entry, invalid(field+".link_target", "it is over %d bytes long or has a NUL byte", filesmsg.MaxPath)
	}
	return entry, nil
}

func infoToProto(info *filesmsg.Info) *cordonv1.FileInfo {
	if info == nil {
		return nil
	}
	p := &cordonv1.FileInfo{
		Path: info.Path, Type: cordonv1.FileType(info.Type), SizeBytes: info.Size, Mode: uint32(info.Mode), LinkTarget: info.Target, Sparse: info.Sparse,
		ModifyTime: timeToProto(filesmsg.Time{Seconds: info.Seconds, Nanos: info.Nanos}), AccessTime: timeToProto(info.Accessed), ChangeTime: timeToProto(info.Changed),
		Uid: info.UID, Gid: info.GID, Owner: info.Owner, Group: info.Group, MoreAttributes: info.MoreAttributes, DirectoryBytes: info.DirectorySize,
	}
	if len(info.Attributes) > 0 {
		p.Attributes = map[string][]byte{}
	}
	for _, a := range info.Attributes {
		p.Attributes[string(a.Name)] = a.Value
	}
	return p
}

func timeToProto(t filesmsg.Time) *timestamppb.Timestamp {
	// A workload can set any time, and one out of range would not decode.
	const year1, year9999 = -62135596800, 253402300799
	return &timestamppb.Timestamp{Seconds: min(max(t.Seconds, year1), year9999), Nanos: int32(t.Nanos)}
}
