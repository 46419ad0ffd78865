package fileapi

import (
	"bytes"
	"context"
	"errors"
	"io"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/model/filesmsg"
)

// batchTarget is the target of a call that has its paths in its entries.
type batchTarget struct{ sandboxAndUser }

func (batchTarget) GetPath() []byte { return nil }

// batch makes a call on entries, and returns the size of each that was not skipped, by its index.
func (f Files) batch(ctx context.Context, at sandboxAndUser, req filesmsg.Request, stream backend.FileStream) (sizes map[uint32]uint32, _ error) {
	stream.Reply = func(r filesmsg.Reply) error {
		if r.Sizes != nil {
			sizes = r.Sizes
		}
		return nil
	}
	err := f.do(ctx, batchTarget{at}, req, stream)
	return sizes, err
}

func checkCount(field string, count int) error {
	if count == 0 || count > filesmsg.MaxEntries {
		return invalid(field, "there are %d, and a batch has 1 to %d", count, filesmsg.MaxEntries)
	}
	return nil
}

// ReadBatch implements the API.
func (f Files) ReadBatch(ctx context.Context, req *cordonv1.ReadBatchRequest) (*cordonv1.ReadBatchResponse, error) {
	if err := checkCount("paths", len(req.GetPaths())); err != nil {
		return nil, err
	}
	read := filesmsg.Request{Op: filesmsg.ReadMany}
	for _, path := range req.GetPaths() {
		read.Entries = append(read.Entries, filesmsg.Entry{Path: path})
	}
	var content []byte
	sizes, err := f.batch(ctx, req, read, backend.FileStream{Data: func(data []byte) error {
		content = bytes.Clone(data)
		return nil
	}})
	if err != nil {
		return nil, err
	}
	resp := &cordonv1.ReadBatchResponse{Contents: map[uint32][]byte{}}
	for i := range uint32(len(read.Entries)) { //nolint:gosec // It has been checked.
		if size, ok := sizes[i]; int(size) > len(content) {
			return nil, errors.New("the file helper sent less than it announced")
		} else if ok {
			resp.Contents[i], content = content[:size], content[size:]
		}
	}
	return resp, nil
}

// WriteBatch implements the API.
func (f Files) WriteBatch(ctx context.Context, req *cordonv1.WriteBatchRequest) (*cordonv1.WriteBatchResponse, error) {
	if err := checkCount("entries", len(req.GetEntries())); err != nil {
		return nil, err
	}
	write := filesmsg.Request{Op: filesmsg.WriteMany}
	var content []byte
	for _, e := range req.GetEntries() {
		entry, err := entryFromProto("entries", &cordonv1.WriteFileStart{Type: e.GetType(), Mode: e.Mode, LinkTarget: e.GetLinkTarget()})
		switch entry.Path, entry.Size = e.GetPath(), len(e.GetData()); {
		case err != nil:
			return nil, err
		case entry.Size > 0 && entry.Type != filesmsg.Regular:
			return nil, invalid("entries.data", "only a regular file has data")
		case len(content)+entry.Size > filesmsg.ChunkBytes:
			return nil, invalid("entries.data", "it comes to over %d bytes", filesmsg.ChunkBytes)
		}
		write.Entries, content = append(write.Entries, entry), append(content, e.GetData()...)
	}
	sizes, err := f.batch(ctx, req, write, backend.FileStream{Content: func() (data []byte, _ error) {
		if data, content = content, nil; data == nil {
			return nil, io.EOF
		}
		return data, nil
	}})
	if err != nil {
		return nil, err
	}
	resp := &cordonv1.WriteBatchResponse{}
	for i := range uint32(len(write.Entries)) { //nolint:gosec // It has been checked.
		if _, ok := sizes[i]; !ok {
			resp.Skipped = append(resp.Skipped, i)
		}
	}
	return resp, nil
}
