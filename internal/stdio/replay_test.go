package stdio

import (
	"bytes"
	"context"
	"errors"
	"testing"
	"testing/synctest"

	"pgregory.net/rapid"
)

func readAll(t rapid.TB, r *Replay, offset uint64) (data []byte, dropped uint64) {
	reader, err := r.Open(offset)
	if err != nil {
		t.Fatal(err)
	}
	defer reader.Close()
	if err := reader.Each(context.Background(), func(c Chunk) error {
		if dropped += c.Dropped; c.Offset != offset+dropped+uint64(len(data)) {
			t.Errorf("a chunk at %d, after %d dropped and %d read from %d", c.Offset, dropped, len(data), offset)
		}
		data = append(data, c.Data...)
		return nil
	}); err != nil {
		t.Fatal(err)
	}
	return data, dropped
}

func TestALateReaderGetsTheEndAndACountOfTheRest(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		capacity := rapid.IntRange(1, 40).Draw(t, "capacity")
		r := NewReplay(capacity)
		var written []byte
		for _, piece := range rapid.SliceOf(rapid.SliceOf(rapid.Byte())).Draw(t, "writes") {
			_, _ = r.Write(piece)
			written = append(written, piece...)
		}
		r.Close()
		offset := rapid.IntRange(0, len(written)).Draw(t, "offset")
		from := max(offset, len(written)-capacity)
		if data, dropped := readAll(t, r, uint64(offset)); !bytes.Equal(data, written[from:]) || dropped != uint64(from-offset) {
			t.Fatalf("got %v after %d dropped, want %v after %d", data, dropped, written[from:], from-offset)
		}
	})
}

func TestAnAttachedReaderHoldsTheWriterBackAndLosesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := NewReplay(8)
		reader, _ := r.Open(0)
		text, finished := bytes.Repeat([]byte("0123456789"), 100), make(chan struct{})
		go func() {
			_, _ = r.Write(text)
			r.Close()
			close(finished)
		}()
		synctest.Wait()
		select {
		case <-finished:
			t.Fatal("the writer ran past a reader")
		default:
		}
		var got []byte
		err := reader.Each(t.Context(), func(c Chunk) error { got = append(got, c.Data...); return nil })
		if err != nil || !bytes.Equal(got, text) {
			t.Errorf("read %d of %d bytes: %v", len(got), len(text), err)
		}
	})
}

func TestAReaderThatLeavesFreesTheWriter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := NewReplay(4)
		reader, _ := r.Open(0)
		ctx, cancel := context.WithCancel(t.Context())
		ended := make(chan error)
		go func() { ended <- reader.Each(ctx, func(Chunk) error { return nil }) }()
		synctest.Wait()
		cancel()
		if err := <-ended; !errors.Is(err, context.Canceled) {
			t.Errorf("a cancelled reader returned %v", err)
		}
		go reader.Close()
		if n, _ := r.Write(make([]byte, 100)); n != 100 {
			t.Errorf("wrote %d bytes", n)
		}
	})
}

func TestDroppedOutputIsReportedAsDroppedButNotTakenFromAReader(t *testing.T) {
	r := NewReplay(16)
	_, _ = r.Write([]byte("hello"))
	r.Close()
	early, _ := r.Open(0)
	r.Drop()
	if data, _ := readAll(t, r, 0); string(data) != "hello" {
		t.Errorf("with a reader still attached, got %q", data)
	}
	early.Close()
	if data, dropped := readAll(t, r, 0); len(data) != 0 || dropped != 5 || r.Len() != 0 {
		t.Errorf("afterwards got %q and %d dropped", data, dropped)
	}
	if _, err := r.Open(6); err == nil {
		t.Error("an offset past the end was accepted")
	}
}
